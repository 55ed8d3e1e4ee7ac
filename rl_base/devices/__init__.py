"""Which device and precision, and the device's memory."""
