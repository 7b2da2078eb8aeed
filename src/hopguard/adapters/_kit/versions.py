"""Comparing an installed framework with the versions that its adapter was tested on."""

from __future__ import annotations

from hopguard.core.errors import ConfigurationError
from hopguard.telemetry._failures import logger


def check_version(distribution: str, tested: str) -> None:
    """Refuse a version below the range ``tested``, and warn of one that is past it."""
    from packaging.specifiers import SpecifierSet

    if (version := _installed(distribution)) is None:
        # No metadata, as in a frozen app; the names that the adapter needs are still checked.
        return
    unmet = [part for part in SpecifierSet(tested) if not part.contains(version, prereleases=True)]
    if any(not part.operator.startswith("<") for part in unmet):
        raise unsupported(distribution, tested, "is too old")
    if unmet:
        logger.warning(
            "%s %s is newer than hopguard was tested with (%s). It has all that hopguard needs, so "
            "it is guarded. Run your own tests before you rely on that.",
            *(distribution, version, tested),
        )


def unsupported(distribution: str, tested: str, why: str) -> ConfigurationError:
    version = _installed(distribution) or "(version unknown)"
    return ConfigurationError(
        f"hopguard can't guard {distribution} {version}, which {why}. "
        f"Install a version that it was tested with: {distribution}{tested}"
    )


def _installed(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
