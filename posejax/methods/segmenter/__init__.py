"""The segmenter: a detector and a training stage that can be added to any method."""
