"""The rules that find the fields of a step and the ends of episodes, in any format."""
