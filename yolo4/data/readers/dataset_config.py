"""Config files of YOLO data sets: a data.yaml, or a Darknet .data file."""

from collections.abc import Iterator
from pathlib import Path

from yolo4.config.yaml_parser import YamlDocument, read_yaml
from yolo4.data.dataset import DetectionDataset
from yolo4.data.images import IMAGE_SUFFIXES, is_image
from yolo4.data.issues import IssueCollector
from yolo4.data.readers.class_lists import parse_yaml_classes, read_names
from yolo4.data.readers.path_mapping import PathResolver
from yolo4.data.readers.paths import list_file_names, read_lines, select_files
from yolo4.data.readers.split_names import find_split_word, group_by_split, select_split_names
from yolo4.data.readers.yolo import read_yolo_splits
from yolo4.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
_USED_KEYS = {"names", "nc", "path", "kpt_shape", "classes"}
_METADATA_KEYS = {"roboflow", "download", "flip_idx", "backup", "results", "eval"}


def is_dataset_config(file: Path, root: Path) -> bool:
    """Return whether `file` is a data.yaml or a Darknet .data file of the data set at `root`."""
    if file.suffix.lower() not in YAML_SUFFIXES:
        return file.suffix == ".data" and root in (file.parent, file.parent.parent)
    if file.parent != root:
        return False
    keys = read_yaml(file).value.keys()
    is_model_config = bool(keys & {"backbone", "head"})  # those have `nc` too
    return "names" in keys or ("nc" in keys and not is_model_config)


def read_yaml_dataset(path: Path, issues: IssueCollector) -> DetectionDataset:
    """Read the data set that the data.yaml at `path` describes.

    Raises:
        UserError: If its classes are invalid, or its train or val path does not exist.
    """
    document = read_yaml(path)
    names = parse_yaml_classes(path, document)
    # `path` is often a directory of another machine, with no counterpart here.
    base = _find_path(str(document.value.get("path", "")), [path.parent]) or path.parent
    split_images = _list_split_images(path, document, [base, path.parent], issues)
    if not split_images:
        split_images = group_by_split(
            select_files(list_file_names(base), IMAGE_SUFFIXES), base, issues
        )
    splits = read_yolo_splits(split_images, list(names), issues, "kpt_shape" in document.value)
    return DetectionDataset(path, list(names.values()), splits)


def read_darknet_dataset(path: Path, issues: IssueCollector) -> DetectionDataset:
    """Read the data set that the Darknet .data file at `path` describes.

    Raises:
        UserError: If its names file is invalid, or its train or valid path does not exist.
    """
    document = YamlDocument({}, {})
    values, lines = document
    for line_number, line in read_lines(path):
        if not line.startswith(("#", ";")):
            key, _, value = (part.strip() for part in line.partition("="))
            if key in values:
                issues.add("unused_subset", f"{path}, line {lines[key]}: {key} is set again")
            values[key] = value
            lines[key] = line_number
    if "names" not in values:
        raise UserError(f"{path}: no `names = FILE` line, so the classes are unknown.")
    resolver = PathResolver(path.parent, issues)
    location = f"{path}, line {lines['names']}"
    classes = read_names(resolver.resolve_path(values["names"], [path.parent], location))
    if values.get("classes", str(len(classes))) != str(len(classes)):
        cause = f"classes is {values['classes']}, and there are {len(classes)} names"
        issues.add("class_count", f"{path}, line {lines['classes']}: {cause}")
    split_images = _list_split_images(path, document, [path.parent], issues)
    return DetectionDataset(
        path, classes, read_yolo_splits(split_images, range(len(classes)), issues)
    )


def _find_path(reference: str, bases: list[Path]) -> Path | None:
    try:
        return PathResolver(bases[-1], IssueCollector()).resolve_path(reference, bases, "")
    except UserError:
        return None


def _list_split_images(
    path: Path, document: YamlDocument, bases: list[Path], issues: IssueCollector
) -> dict[str, list[Path]]:
    """Return the images of each split that has a key, and report the other keys."""
    references = {
        key: [str(item) for item in (value if isinstance(value, list) else [value])]
        for key, value in document.value.items()
        if key not in _USED_KEYS | _METADATA_KEYS and value not in ("", "null", "~")
    }
    locations = {key: f"{path}, line {document.lines[key]}" for key in references}
    split_keys = select_split_names(filter(str.isalnum, references))  # not `val_split: 0.2`
    for key, items in references.items():
        if key not in split_keys.values():
            is_subset = find_split_word(key) or any(
                "/" in item.partition("://")[0] or _find_path(item, bases) for item in items
            )
            issues.add("unused_subset" if is_subset else "unused_key", f"{locations[key]}: {key}")

    split_images: dict[str, list[Path]] = {}
    resolver = PathResolver(path.parent, issues)
    for split, key in sorted(split_keys.items(), key=lambda item: item[0] == "test"):
        location = locations[key]
        try:
            sources = [resolver.resolve_path(item, bases, location) for item in references[key]]
        except UserError as error:
            if split == "test":  # exporters write this line whether or not there is such a split
                issues.add("no_test", error)
                continue
            raise
        images = (
            image
            for source in sources
            for image in _list_images(source, resolver, bases, issues.for_split(split))
        )
        split_images[split] = list(dict.fromkeys(images))
        if (
            not split_images[split]
            and split != "test"
            and any(source.is_dir() for source in sources)
        ):
            raise UserError(f"{location}: there are no images in {sources[0]}.")
    return split_images


def _list_images(
    source: Path, resolver: PathResolver, bases: list[Path], issues: IssueCollector
) -> Iterator[Path]:
    """Yield the images of `source`: a directory, an image, or a text file of image paths."""
    if source.is_dir():
        yield from select_files(list_file_names(source), IMAGE_SUFFIXES)
        return
    if is_image(source):
        yield source
        return
    lines = read_lines(source)
    references = [line for _, line in lines]
    try:
        paths = resolver.resolve_list(references, [source.parent, *bases], str(source))
    except UserError as error:
        issues.add("bad_image", error)
        return
    for (line_number, _), result in zip(lines, paths, strict=True):
        if isinstance(result, str):
            issues.add("bad_image", f"{source}, line {line_number}: {result}")
        else:
            yield result
