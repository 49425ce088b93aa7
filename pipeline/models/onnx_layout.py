"""The files of an ONNX bundle, which holds them in place of a model's weights file and encoders."""

from pipeline.storage import files

MANIFEST_FILE = "onnx.json"  # by modality, its sampling
CLASSIFIER_FILE = "classifier.npz"  # the tensors of the model's weights file
GRAPH_FILE = "onnx/{modality}.onnx"
FRONT_END_FILE = "onnx/{modality}.npz"  # of an audio modality: the resampler's `gains`, and any mel `filters`
ONNX_FORMAT_VERSION = 1


def is_onnx_bundle(directory: str) -> bool:
    return bool(files.stat(files.join(directory, MANIFEST_FILE)))
