"""Anchors fitted to a data set's boxes."""

import warnings

import numpy as np

from yolo4.config.schema import DataConfig
from yolo4.data.dataset import DatasetSplit
from yolo4.data.validation import compute_box_sizes

ANCHORS_PER_LEVEL = 3
SAMPLE_COUNT = 10_000  # more boxes would not move the cluster centers
MIN_BOX_SIZE = 2.0  # input pixels
JITTER_STD = 0.1  # of the log size
KMEANS_ITERATIONS = 30


def fit_anchors(
    split: DatasetSplit, data_config: DataConfig, level_count: int
) -> list[list[list[float]]]:
    """Fit anchors to the non-crowd boxes of `split`, by k-means on their log sizes.

    The result depends only on the data, and not on the run's seed.

    Returns:
        [level_count][ANCHORS_PER_LEVEL][width, height] in input pixels, by ascending area.
    """
    from scipy.cluster.vq import kmeans2  # a slow import, which only fitting needs

    box_sizes = compute_box_sizes(split, data_config)[~split.crowd]
    rng = np.random.default_rng(0)
    log_sizes = np.log(np.maximum(rng.choice(box_sizes, SAMPLE_COUNT), MIN_BOX_SIZE))
    # Jitter keeps the anchors distinct when the boxes are few or identical.
    log_sizes += rng.normal(0, JITTER_STD, log_sizes.shape)

    sorted_by_area = log_sizes[log_sizes.sum(1).argsort()]
    quantile_groups = np.array_split(sorted_by_area, level_count * ANCHORS_PER_LEVEL)
    initial_centers = np.array([group.mean(0) for group in quantile_groups])
    with warnings.catch_warnings():
        # An empty cluster keeps its previous center, which is still a usable anchor.
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        centers, _ = kmeans2(log_sizes, initial_centers, KMEANS_ITERATIONS, minit="matrix")
    anchors = np.exp(centers[centers.sum(1).argsort()])
    return anchors.round(1).reshape(level_count, ANCHORS_PER_LEVEL, 2).tolist()
