"""The exceptions that users may catch."""


class SettingsError(ValueError):
    """An option or environment variable of inductor-ext has an invalid name or value."""


class SyclError(RuntimeError):
    """The SYCL target lacks a tool or a device, or one of them reported an error."""
