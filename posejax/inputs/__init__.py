"""Network input preparation: patch extraction on the host; cropping, augmentation and rendering on the device."""
