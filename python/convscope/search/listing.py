"""From a bench's listing to candidates."""

from __future__ import annotations

from collections.abc import Iterable

from convscope.bench.protocol import Bench, EngineOffer, Listing, Offer
from convscope.results.candidates import Candidate, Candidates, Engine
from convscope.values.environment import Environment
from convscope.values.ids import NATIVE, AlgorithmId
from convscope.values.problem import Problem
from convscope.values.words import Basis, Status

CUDNN = "cudnn"  # as a backend
ROUTE_ENGINES = 4  # inner engines listed for each route


def _candidate(offer: Offer) -> Candidate:
    return Candidate(
        offer.id,
        notes=offer.notes,
        ranks=dict(offer.ranks),
        workspace=offer.workspace,
        eligible=offer.reason is None,
        reason=offer.reason,
        allowed=offer.allowed,
        status=Status.REFUSED if offer.refusal else Status.LISTED,
        detail=offer.refusal,
    )


def heuristic_pick(listing: Listing, refused: Iterable[AlgorithmId] = ()) -> AlgorithmId | None:
    """The first in PyTorch's order, but for those that turned out not to build."""
    if listing.backend != CUDNN:
        return NATIVE
    turns = {offer.id: offer.turn for offer in listing.candidates if offer.turn is not None}
    return min(turns.keys() - refused, key=turns.__getitem__, default=None)


def as_candidates(listing: Listing, problem: Problem, environment: Environment) -> Candidates:
    notes = [listing.absence] if listing.absence else []
    if listing.backend != CUDNN:
        notes.append(
            f"PyTorch does not use cuDNN for this problem. Its backend is {listing.backend}."
        )
    predicted = heuristic_pick(listing)
    if faulty := next((c for c in listing.candidates if c.id == predicted and not c.allowed), None):
        notes.append(f"This torch would pick {predicted}, which is {faulty.reason}.")
    return Candidates(
        environment,
        problem,
        Basis.LISTED,
        backend=listing.backend,
        predicted=predicted,
        notes=notes,
        candidates=list(map(_candidate, listing.candidates)),
    )


def as_engines(offers: Iterable[EngineOffer]) -> list[Engine]:
    return [Engine(offer.id, offer.notes, offer.knobs, offer.refusal) for offer in offers]


def list_on(
    bench: Bench,
    *,
    legacy: bool = True,
    route_engines: int = ROUTE_ENGINES,
    without: tuple[str, ...] = (),
) -> Candidates:
    """Builds no plan, so engines have no workspace yet. Raises Failed."""
    listing = bench.candidates(legacy=legacy, route_engines=route_engines, without=without)
    return as_candidates(listing, bench.problem, bench.environment)
