"""The training config: common defaults, then the method's defaults, a config file, and single overrides."""
