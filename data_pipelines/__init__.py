"""Host-side data loading: dataset directories are parsed into frames, from which patch records are extracted."""
