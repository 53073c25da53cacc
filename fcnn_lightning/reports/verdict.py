"""A comparison's outcome in words: who won, whether that is more than noise, and who could not be ranked."""

from collections.abc import Sequence
from statistics import fmean

from .statistics import LEVEL, Group, folds_p_value, p_value, ranking

MAX_NAMES = 8


def verdict(groups: Sequence[Group]) -> str:
    if ranked := ranking(groups):
        winner, *others = ranked
        sentences = [f"Best on validation: {winner.name}, at {winner.mean('val_accuracy'):.2%}."]
        if others:
            sentences += lead_of(winner, others)
        elif len(groups) == 1:
            sentences.append("There is nothing to compare it with.")
    else:
        sentences = ["There is no winner."]
    sentences += not_ranked(groups)
    if unfinished := sum(group.missing["unfinished"] for group in groups):
        sentences.append(f"{unfinished} trial(s) are unfinished: run the sweep again to complete it.")
    return " ".join(sentences)


def lead_of(winner: Group, others: Sequence[Group]) -> list[str]:
    runner_up, *rest = others
    if obstacle := why_no_test(winner, runner_up):
        return [obstacle]
    p = chance_of_luck(winner, runner_up)
    points = 100 * (fmean(winner.values("val_accuracy")) - fmean(runner_up.values("val_accuracy")))
    lead = f"Its lead of {points:.2f} points over {runner_up.name}"
    noise = "the noise between folds" if winner.is_cross_validated else "seed noise"
    if p < LEVEL:
        sentences = [f"{lead} exceeds {noise} (p = {p:.2g})."]
    else:
        sentences = [f"{lead} is within {noise} (p = {p:.2g}): either may be better."]
    if winner.is_cross_validated:
        wins = sum(difference > 0 for difference in differences_by_fold(winner, runner_up))
        sentences.append(f"It is ahead on {wins} of {len(winner.folds)} folds.")
    if close := [g for g in rest if not why_no_test(winner, g) and chance_of_luck(winner, g) >= LEVEL]:
        sentences.append(f"It cannot be told apart from: {names(close)}.")
    return sentences


def why_no_test(one: Group, other: Group) -> str | None:
    if one.is_cross_validated or other.is_cross_validated:
        if one.folds != other.folds or fold_count(one) != fold_count(other):
            return "The best two were not validated on the same folds, so there is no verdict."
    elif one.shares_members or other.shares_members:
        return "Ensembles that share members cannot tell a lead from luck, so there is no verdict."
    elif min(len(one.runs), len(other.runs)) < 2:
        return "One seed cannot tell a lead from luck, so there is no verdict: add seeds."
    return None


def chance_of_luck(one: Group, other: Group) -> float:
    """The p-value of the difference between their validation accuracies."""
    if one.is_cross_validated:
        return folds_p_value(differences_by_fold(one, other), fold_count(one))
    return p_value(one.values("val_accuracy"), other.values("val_accuracy"))


def fold_count(group: Group) -> int:
    return group.runs[0].identity.get("data.folds", 0)


def differences_by_fold(one: Group, other: Group) -> list[float]:
    return [a - b for a, b in zip(one.by_fold("val_accuracy"), other.by_fold("val_accuracy"))]


def not_ranked(groups: Sequence[Group]) -> list[str]:
    """A sentence for each reason that keeps some settings out of the ranking."""
    by_reason: dict[str, list[Group]] = {}
    for group in groups:
        if reason := why_not_ranked(group):
            by_reason.setdefault(reason, []).append(group)
    return [f"Not ranked, {reason}: {names(some)}." for reason, some in by_reason.items()]


def why_not_ranked(group: Group) -> str | None:
    """None also for a setting that is only waiting for its turn."""
    if group.missing["diverged"]:
        return "as training diverged"
    if not group.runs:
        return "as training ran out of memory" if group.missing["failed"] else None
    if not group.values("val_accuracy"):
        is_turned_off = group.runs[0].identity.get("trainer.limit_val_batches") == 0
        cause = "trainer.limit_val_batches is 0" if is_turned_off else "data.val_size sets no images aside"
        return f"for lack of a validation accuracy ({cause}, and the test set must not pick a winner)"
    return None


def names(groups: Sequence[Group]) -> str:
    listed = "; ".join(group.name for group in groups[:MAX_NAMES])
    return f"{listed} and others" if len(groups) > MAX_NAMES else listed
