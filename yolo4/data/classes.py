"""COCO's class names, and the matching of class names between models and data sets."""

import re
from collections import Counter
from collections.abc import Sequence

COCO_CLASSES = (  # noqa: SIM905
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,"
    "backpack,umbrella,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,"
    "baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,"
    "bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,"
    "oven,toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
).split(",")
COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
# The names that Darknet and Pascal VOC use for some COCO classes.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


def match_classes(source_names: Sequence[str], target_names: Sequence[str]) -> dict[str, str]:
    """Return the target name of each source name that has one.

    Equal names match. The rest match across case, spaces and synonyms, where that is unambiguous.
    Placeholder source names match by index, if both lists have the same length.
    """
    common_names = set(source_names) & set(target_names)
    if not common_names and list(source_names) == make_placeholder_names(len(target_names)):
        return dict(zip(source_names, target_names, strict=True))

    def index_remaining_names(names: Sequence[str]) -> dict[str, str]:
        pairs = [(_normalize_name(name), name) for name in names if name not in common_names]
        counts = Counter(key for key, _ in pairs)
        return {key: name for key, name in pairs if counts[key] == 1}

    sources = index_remaining_names(source_names)
    targets = index_remaining_names(target_names)
    inexact_matches = {name: targets[key] for key, name in sources.items() if key in targets}
    return {name: name for name in common_names} | inexact_matches


def get_default_category_ids(classes: Sequence[str]) -> list[int]:
    """Return COCO's category ids if `classes` are COCO's, and otherwise their indices."""
    is_coco = list(map(_normalize_name, classes)) == list(map(_normalize_name, COCO_CLASSES))
    return COCO_IDS if is_coco else list(range(len(classes)))


def make_placeholder_names(class_count: int) -> list[str]:
    """Return "class 0", "class 1" and so on, for classes whose names are unknown."""
    return [f"class {index}" for index in range(class_count)]


def _normalize_name(name: str) -> str:
    key = re.sub(r"[\s_]", "", name.casefold())
    return _SYNONYMS.get(key, key)
