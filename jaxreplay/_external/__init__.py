"""Large leaves that live outside the state, which has a reference in place of each."""
