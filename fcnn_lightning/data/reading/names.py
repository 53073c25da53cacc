"""What the name of a file says: its form, its split, its role, and which other files belong with it."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...console import notice
from ...errors import InputError
from .files import File

FORMS = {  # in order of preference
    "IDX": r".*(images|labels)[-._]idx[1-3][-._](ubyte|int)",
    "CSV": r".*\.[ct]sv",
    "npz": r".*\.npz",
    "parquet": r".*\.(parquet|pq)",
    # HEIC and AVIF cannot be read, but count as pictures so that they are named and not passed over.
    "pictures": r".*\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[gp]m|heic|avif)",
    "npy": r".*\.npy",
}
ROLES = {"images": r"x|images?|imgs?|pixels", "labels": r"y|labels?|lbls?|targets?"}
VAGUE_ROLES = {"images": r"data|features|inputs?|pictures", "labels": r"class(?:es)?|categor(?:y|ies)"}
SPLIT_WORDS = r"train(?:ing)?|test(?:ing)?|t10k|val(?:id|idation)?"
FILLER = rf"set|data(?:set)?|{ROLES['images']}|{ROLES['labels']}"
SPLIT = re.compile(rf"(?:(?<![a-z])|(?<=\b[xy]))({SPLIT_WORDS})(?=set|data|image|img|label|[xy]\b|[^a-z]|$)")
SPLITS = {"tr": "train", "te": "test", "t1": "test", "va": "val"}
EMNIST = re.compile(r"emnist[-_](balanced|byclass|bymerge|digits|letters|mnist)[-_][^/]*(ubyte|csv)", re.IGNORECASE)
SHARD = re.compile(r"(?<![v(\d])(\d+)(-of-\d+[^./]*)?(?=(\.\w+)+(/[^/]+\.npy)?$)")


def form_of(file: File) -> str | None:
    name = file.path.name.lower().removesuffix(".gz")
    return next((form for form, pattern in FORMS.items() if re.fullmatch(pattern, name)), None)


def spelled(name: str) -> str:
    """In small letters, with the words of a name like myTrainSet set apart."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def split_in(names: Sequence[str]) -> str | None:
    """The split that the last of these names to have one gives."""
    found = [word for name in names for word in SPLIT.findall(spelled(name))]
    return SPLITS[found[-1][:2]] if found else None


def is_only_a_split(name: str) -> bool:
    """`train` or `test_images`, but not `test_tube`."""
    return bool(re.fullmatch(rf"({SPLIT_WORDS}|{FILLER}|[^a-z])+", name.lower()) and split_in([name]))


def names_under(file: File, root: Path) -> list[str]:
    """The folders that say something about a file, and its own name. Those above the root say nothing."""
    root = root if root.is_dir() else root.parent
    return [root.name if is_only_a_split(root.name) else "", *file.path.relative_to(root).parts]


def role_in(name: str, roles: dict[str, str] = ROLES) -> str | None:
    words = re.findall("[a-z]+", SPLIT.sub("_", spelled(name.partition(".npy")[0])))
    if words and re.fullmatch("names?|ids?|paths?|files?", words[-1]):  # label_names are no labels
        return None
    return next((role for word in words[::-1] for role in roles if re.fullmatch(roles[role], word)), None)


def one_set(files: Sequence[File]) -> list[File]:
    """The one file of a role, or its shards. x and x.gz count as one, and so do a zip and what was unpacked from it."""
    files = sorted([file for file in files if not file.member] or files, key=lambda file: len(str(file)))
    distinct = list(
        {file.path.with_name(re.sub(r"\.gz$|[-._]", "", file.path.name.lower())): file for file in files[::-1]}.values()
    )
    numbers = {file: match for file in distinct if (match := SHARD.search(str(file)))}
    ordered = sorted(numbers, key=lambda file: int(numbers[file][1]))
    if (of := re.search(r"-of-(\d+)", distinct[0].path.name)) and len(distinct) < int(of[1]):
        notice(f"WARNING: {distinct[0]} is one of {int(of[1])} shards, of which only {len(distinct)} are read.")
    if len(distinct) == 1:
        return distinct
    are_shards = len(numbers) == len(distinct) and len({SHARD.sub("", str(file)) for file in distinct}) == 1
    if are_shards and not re.fullmatch(r"arr_[1-9]\d*", ordered[-1].path.stem):  # savez numbers unnamed arrays
        found = [int(numbers[file][1]) for file in ordered]
        if found[0] < 2 or numbers[ordered[0]][2]:
            if gaps := [n + 1 for n, after in zip(found, found[1:]) if after != n + 1]:  # noqa: RUF007
                raise InputError(f"{ordered[0]} is one of several shards, but number {gaps[0]} is missing. Fetch it.")
            return ordered
    first, second = (next((p for p in f.path.parents if p.suffix == ".npz"), f.path) for f in distinct[::-1][:2])
    if first == second:
        listed = " and ".join(file.path.stem for file in distinct[:2])
        raise InputError(f"{first}: cannot choose between {listed}. Save only x_train, y_train, x_test and y_test.")
    if {role_in(first.name), role_in(second.name)} == set(ROLES):
        raise InputError(f"{first} and {second} are two tables. Make one, with the labels in a column called label.")
    advice = "Give" if first.exists() and second.exists() else "Unpack the archive, and give"
    raise InputError(f"cannot choose between {first} and {second}. {advice} the path of one of them.")
