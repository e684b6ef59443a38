"""Image files as a model's input, and the names of its classes."""

from anydnn.images.files import images_in
from anydnn.images.labels import labels_of, read_labels
from anydnn.images.preprocessing import Preprocessing
from anydnn.images.sources import preprocessing_of

__all__ = ["Preprocessing", "images_in", "labels_of", "preprocessing_of", "read_labels"]
