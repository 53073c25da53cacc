"""From a diagnosis to the edits of its script. Each change is made whole, or is left to the user with the reason."""

import libcst as cst

from ..findings import REPLAYED_STEP, Finding, is_slow, larger_batch
from ..learning_rate import rate_for
from ..measurements import EvaluationLoader, Measurements
from ..syntax.loops import Loop, is_repeated, loops_over
from ..syntax.source import Source, name_of
from .counting import end_accumulation, rescale_counts
from .draft import Draft, Note, Unsafe
from .optimizer import fuse, set_rate
from .placing import make_resident, move_evaluation_batches
from .replaying import replay_step, use_fast_trainer
from .resizing import is_resized, resize

EDITED = ("small-batch", "data-bound", "evaluation", "fused", "trainer", "replay")  # the findings that have an edit


def draft_for(source: Source, m: Measurements, findings: list[Finding]) -> Draft:
    draft, found = Draft(source), {finding.id: finding for finding in findings}
    is_enlarged = False
    if finding := found.get("small-batch"):
        with draft.all_or_nothing(finding.change):
            enlarge_batch(draft, m)
            is_enlarged = True
    is_on_fast_path = m.is_on_fast_path or take_fast_path(draft, m, is_enlarged)
    if "fused" in found and not is_on_fast_path:  # which fuses the optimizer itself
        with draft.all_or_nothing("Pass fused=True to the optimizer."):
            fuse(draft, m)
    for loader in filter(is_slow, m.evaluations):
        with draft.all_or_nothing(f"Evaluate in batches of {larger_batch(loader)}."):
            enlarge_evaluation(draft, m, loader)

    # Once the updates are quick, loading is what is left, even where it cost little before.
    finding = found.get("data-bound")
    if m.resident_rate and m.trainer_class and is_on_fast_path:
        pass  # FastTrainer sees to it
    elif m.resident_rate and (finding or is_enlarged or is_on_fast_path):
        with draft.all_or_nothing("Read the training set once, with loader = resident(loader)."):
            make_resident(draft, training_loader(source, m), m)
            draft.made.append("The training set is read once, by resident().")
            keep_validation_sets(draft, m)
    elif finding:
        change_workers(draft, m, finding)
    if loader_call := source.call_at(m.lines.get("loader"), "DataLoader"):
        move_evaluation_batches(draft, training_loops(source, loader_call))

    for finding in findings:
        is_cured = finding.id == "loop" and finding.line is None and is_enlarged
        if finding.id not in EDITED and finding.severity != "note" and not is_cured:
            draft.notes.append(Note(f"{finding.message} {finding.change}", finding.line, finding.code))
    return draft


def training_loader(source: Source, m: Measurements) -> cst.Call:
    line = m.lines.get("loader")
    if line is None:
        raise Unsafe("the batches do not come from a DataLoader")
    call = source.call_at(line, "DataLoader")
    if call is None:
        raise Unsafe("the DataLoader is not made by a call of its own in this file", line)
    return call


def training_loops(source: Source, loader: cst.Call) -> list[Loop]:
    return [loop for loop in loops_over(source, loader) if loop.trains]


def enlarge_batch(draft: Draft, m: Measurements) -> None:
    """With all that depends on it: the learning rate, accumulation, and whatever counts batches."""
    assert m.best_batch
    loader = training_loader(draft.source, m)
    loops = training_loops(draft.source, loader)
    if not loops:
        raise draft.unsafe("the loop that trains on this loader was not found in this file", loader)
    if m.loader_batch_size != m.batch_size:
        raise draft.unsafe("the model is not given this loader's batches as they are", loader)
    rate = rate_for(m, m.best_batch)
    if rate is None:
        raise Unsafe("no rule is known for how this optimizer's learning rate should follow", m.lines.get("optimizer"))

    resize(draft, loader, m.batch_size, m.best_batch, trains=True)
    if m.accumulation > 1:
        end_accumulation(draft, loops, m)
        draft.made.append(f"One batch of {m.best_batch} replaces {m.accumulation} accumulated ones of {m.batch_size}.")
    else:
        draft.made.append(f"The batch size goes from {m.batch_size} to {m.best_batch}.")
    set_rate(draft, loops, m, rate)
    rescale_counts(draft, loops, m, m.best_batch / m.batch_size)


def take_fast_path(draft: Draft, m: Measurements, is_enlarged: bool) -> bool:
    """Whether that edit could be made."""
    if m.trainer_class:
        with draft.all_or_nothing("Use FastTrainer in place of the Trainer."):
            use_fast_trainer(draft, m)
            return True
    elif m.can_be_replayed and (m.accumulation == 1 or is_enlarged):
        with draft.all_or_nothing("Put the update into a function that is replayed without its Python.", REPLAYED_STEP):
            replay_step(draft, training_loops(draft.source, training_loader(draft.source, m)), m)
            return True
    return False


def enlarge_evaluation(draft: Draft, m: Measurements, loader: EvaluationLoader) -> None:
    call = draft.source.call_at(loader.line, "DataLoader")
    if call is None:
        raise Unsafe("the DataLoader is not made by a call of its own in this file", loader.line)
    if is_resized(draft, call) and loader.batch_size == m.batch_size:
        draft.made.append(f"Evaluation shares that batch size, in place of {loader.batch_size}.")
        return
    if draft.source.is_at(call, m.lines.get("loader")):
        raise draft.unsafe("this line makes the training loader too", call)
    resize(draft, call, loader.batch_size, larger_batch(loader), trains=False)
    draft.made.append(f"Evaluation's batch size goes from {loader.batch_size} to {larger_batch(loader)}.")


def keep_validation_sets(draft: Draft, m: Measurements) -> None:
    """A set that is read only once gains nothing from being kept."""
    source = draft.source
    for loader in m.evaluations:
        call = source.call_at(loader.line, "DataLoader")
        if not (call and loader.can_be_resident) or source.is_at(call, m.lines.get("loader")):
            continue
        places = [loop.node for loop in loops_over(source, call)]
        if any(
            is_repeated(source, place) or name_of(getattr(place, "name", None)) == "validation_step" for place in places
        ):
            with draft.all_or_nothing("Read the validation set once, with resident()."):
                make_resident(draft, call, m)
                draft.made.append("So is the validation set.")


def change_workers(draft: Draft, m: Measurements, finding: Finding) -> None:
    if not (finding.speedup and m.best_workers):
        draft.notes.append(Note(f"{finding.message} {finding.change}", finding.line, finding.code))
        return
    with draft.all_or_nothing(finding.change):
        draft.set_argument(training_loader(draft.source, m), "num_workers", 5, m.workers or 0, m.best_workers)
        draft.made.append(f"The loader gets {m.best_workers} worker(s). It cannot be resident: {m.not_resident}.")
