"""Single steps."""

from jaxreplay._step import StepId
from jaxreplay.custom import Reader, Rows, Rule, View


class Steps(View):
    """Every stored step, as it was added: `[B, ...]`. The default, and every buffer serves it.

    Examples:
        >>> import jax
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(8, view=Steps())
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": 7})
        >>> buffer.sample(state, jax.random.key(0), 2).data["x"].tolist()
        [7, 7]
    """

    saved_name = "Steps"

    def rule(self) -> Rule:
        return Rule(lookahead=0)

    def rows(self, reader: Reader, anchor: StepId) -> Rows:
        return reader.at(anchor).replace(mask=True)
