"""The names under which kvpack's attention is registered with transformers."""


class AttentionName(str):
    """Finds our function in transformers' registries, and equals the name of the stock function that it stands in for.

    Models compare the name with "sdpa" and "eager" to choose what they hand to attention. Under any other name, some
    leave their sparse mask to a kernel that is not there, and are silently wrong.
    """

    __hash__ = str.__hash__

    @property
    def stock(self) -> str:
        return "eager" if "eager" in self else "sdpa"

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or other == self.stock

    def __ne__(self, other: object) -> bool:
        return not self == other


#: Ours, by the implementation that each falls back to. transformers reads meaning into a name that contains "sdpa" or
#: "flash".
NAME_FOR = {"sdpa": AttentionName("kvpack"), "eager": AttentionName("kvpack_eager")}
