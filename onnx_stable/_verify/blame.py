"""Which of a rewrite's sites a failed verification comes from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from onnx_stable._records import Site
from onnx_stable._verify.verification import SiteResult, Verdict, Verification

_UNVERIFIED = "it did not pass verification"


def blamed(
    sites: Sequence[Site], result: Verification, leading_to: Callable[[Iterable[str]], set[str]]
) -> dict[tuple[str, str], str]:
    """A reason for each, by scope and output. There is none once the rewrite does no harm."""
    reasons: dict[tuple[str, str], str] = {}

    def blame(reason: str, *suspects: set[str]) -> None:
        """The first of these sets of names that holds any site; or else every site."""
        groups = ([site for site in sites if site.output in names] for names in suspects)
        for site in next(filter(None, groups), sites):
            reasons.setdefault((site.scope, site.output), f"{_UNVERIFIED}: {reason}")

    for judged in result.sites:
        if judged.verdict is not Verdict.PASSED:
            blame(_reason(judged), *_names(judged))
    if not reasons and result.model.worsened:
        blame(result.model.failures[0], leading_to(result.model.worsened))
    return reasons


def _reason(judged: SiteResult) -> str:
    return f"{judged.verdict}; {judged.judgement.reason}"


def _names(judged: SiteResult) -> tuple[set[str], set[str]]:
    """A judged site may have grown beyond the value that a rule replaced."""
    inside = {name for node in judged.nodes_before for name in node.outputs}
    return {each.output for each in judged.occurrences}, inside
