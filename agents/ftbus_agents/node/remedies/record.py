"""The node's record of a remedy's orders, which makes each happen at most once. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Field

from ftbus import Draft, catalog
from ftbus_agents.fleet.state import NodeState

P = TypeVar("P", bound=catalog.Payload)

_ORDERS_KEPT = 64  # ample, since a node has one order open at a time


@dataclass(frozen=True, slots=True)
class OrderKinds(Generic[P]):
    """The events with which a remedy is ordered and answered."""

    order: catalog.Kind[P]
    results: Sequence[catalog.Kind[Any]]  # each payload has the id of its order in `order`


class TakenOrder(BaseModel, Generic[P]):
    """An order that the node has taken from the bus: its event's id, and its payload."""

    order_id: str
    order: P


class OrderRecord(BaseModel, Generic[P]):
    """The ids of the latest orders that were answered, and the order that is being carried out.

    Set `calling` and store the record before acting. Store it again in one transaction with each
    answer. The fields' names are those of the spool note.
    """

    answered: list[str] = Field(default_factory=list)
    calling: TakenOrder[P] | None = None  # the order whose action has begun, or may have

    def next_order(self, kinds: OrderKinds[P], bus: NodeState) -> TakenOrder[P] | None:
        """Return the oldest open order that has no answer."""
        # A result on the bus counts too, because this record may have been wiped.
        results = (each.payload.order for kind in kinds.results for each in bus.all(kind))
        answered = {*self.answered, *results}
        new = next((each for each in bus.all(kinds.order) if each.event.id not in answered), None)
        return TakenOrder(order_id=new.event.id, order=new.payload) if new else None

    def answer(self, taken: TakenOrder[P], result: Draft) -> Draft:
        """Mark an order as answered, and return its result as a condition that the order caused."""
        self.finish(taken)
        return replace(result, condition=f"result/{taken.order_id}", cause=taken.order_id)

    def finish(self, taken: TakenOrder[P]) -> None:
        self.calling = None
        self.answered = [*self.answered, taken.order_id][-_ORDERS_KEPT:]
