"""`zero_shot`: poses from meshes alone, by matching pretrained descriptors."""
