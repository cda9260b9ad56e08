"""The data set that `posejax label` writes: model-labeled frames, their records, and the contact sheet."""
