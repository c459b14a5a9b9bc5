"""auto(): applies the cached picks, and tunes what they lack in pauses between the steps."""
