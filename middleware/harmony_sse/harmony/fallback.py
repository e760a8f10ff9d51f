"""Output that is most likely a mistake, and goes out as written only if nothing better comes."""

from __future__ import annotations

from .call import Call

# A call that is none but that the engine parsed, or the arguments of a call that lost its recipient.
Item = Call | str


class Fallback:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.unsaid: list[str] = []  # their text, which becomes reasoning as soon as anything else goes out
        self._is_old = False  # the items are from an earlier generation

    def add(self, item: Item, text: str) -> None:
        if self._is_old:
            self.clear()  # two generations' calls must not both run
        self.items.append(item)
        if text:
            self.unsaid.append(text)

    def take_unsaid(self) -> list[str]:
        texts = self.unsaid
        self.unsaid = []
        return texts

    def take(self) -> list[Item]:
        items = self.items
        self.unsaid = []
        self.clear()
        return items

    def drop_arguments(self) -> bool:
        """Those that have just lost their recipient are never the answer. Returns whether there were any."""
        has_some = not self._is_old and any(isinstance(item, str) for item in self.items)
        if has_some:
            self.clear()
        return has_some

    def clear(self) -> None:
        self.items = []
        self._is_old = False

    def next_generation(self) -> None:
        self._is_old = True

    def generation_failed(self) -> None:
        """What a generation wrote before an error may not be all that it meant to."""
        if not self._is_old:
            self.clear()
