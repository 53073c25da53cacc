"""What the name of a file says: its form, its split, its role, and which other files belong with it."""

import re
from collections.abc import Sequence
from itertools import pairwise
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
# A split's word on its own, or joined to a usual neighbour, as in xtrain, testset or trainlabels.
SPLIT = re.compile(rf"(?:(?<![a-z])|(?<=\b[xy]))({SPLIT_WORDS})(?=set|data|image|img|label|[xy]\b|[^a-z]|$)")
SPLITS = {"tr": "train", "te": "test", "t1": "test", "va": "val"}
EMNIST = re.compile(r"emnist[-_](balanced|byclass|bymerge|digits|letters|mnist)[-_][^/\\]*(ubyte|csv)", re.IGNORECASE)
# The number that ends a name, as in part3.csv or train-00001-of-00004.parquet, but not in v2 or (1).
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


def leave_aside(files: Sequence[File]) -> None:
    others = " and others" if len(files) > 1 else ""
    notice(f"Leaving {files[0]}{others} aside: named neither train nor test.")


def one_set(files: Sequence[File]) -> list[File]:
    """The one file of a role, or its shards in their order."""
    distinct = without_copies(files)
    total = re.search(r"-of-(\d+)", distinct[0].path.name)
    if total and len(distinct) < int(total[1]):
        notice(f"WARNING: {distinct[0]} is one of {int(total[1])} shards, of which only {len(distinct)} are read.")
    if len(distinct) == 1:
        return distinct
    shards = as_shards(distinct)
    if not shards:
        raise InputError(why_no_choice(distinct))
    return shards


def without_copies(files: Sequence[File]) -> list[File]:
    """x and x.gz count as one file, and so do a zip and what was unpacked from it. The shortest name is kept."""
    unpacked = [file for file in files if not file.member]
    shortest_first = sorted(unpacked or files, key=lambda file: len(str(file)))
    by_plain_name = {}
    for file in reversed(shortest_first):
        plain_name = re.sub(r"\.gz$|[-._]", "", file.path.name.lower())
        by_plain_name[file.path.with_name(plain_name)] = file
    return list(by_plain_name.values())


def as_shards(files: Sequence[File]) -> list[File] | None:
    """The files in the order of their numbers, if their names differ only by a count that starts at 0 or 1."""
    paths = {file: file.path.as_posix() for file in files}
    matches = {file: match for file in files if (match := SHARD.search(paths[file]))}
    if len(matches) < len(files) or len({SHARD.sub("", path) for path in paths.values()}) > 1:
        return None
    ordered = sorted(files, key=lambda file: int(matches[file][1]))
    if re.fullmatch(r"arr_[1-9]\d*", ordered[-1].path.stem):  # savez numbers unnamed arrays
        return None
    numbers = [int(matches[file][1]) for file in ordered]
    states_its_total = matches[ordered[0]][2]
    if numbers[0] > 1 and not states_its_total:
        return None
    for number, following in pairwise(numbers):
        if following != number + 1:
            raise InputError(f"{ordered[0]} is one of several shards, but number {number + 1} is missing. Fetch it.")
    return ordered


def why_no_choice(files: Sequence[File]) -> str:
    def as_the_user_knows_it(file: File) -> Path:
        """For an array in an .npz, that file."""
        return next((parent for parent in file.path.parents if parent.suffix == ".npz"), file.path)

    first, second = as_the_user_knows_it(files[-1]), as_the_user_knows_it(files[-2])
    if first == second:
        listed = " and ".join(file.path.stem for file in files[:2])
        return f"{first}: cannot choose between {listed}. Save only x_train, y_train, x_test and y_test."
    if {role_in(first.name), role_in(second.name)} == set(ROLES):
        return f"{first} and {second} are two tables. Make one, with the labels in a column called label."
    advice = "Give" if first.exists() and second.exists() else "Unpack the archive, and give"
    return f"cannot choose between {first} and {second}. {advice} the path of one of them."
