"""Which release of each training library a run uses, from pins, lock files and installed metadata."""

from trainlint.sources.pins.environment import site_packages
from trainlint.sources.pins.frameworks import with_framework_ranges
from trainlint.sources.pins.libraries import packages_of
from trainlint.sources.pins.requirement import parse_target
from trainlint.sources.pins.resolve import has_own_pins, resolve_versions

__all__ = ["has_own_pins", "packages_of", "parse_target", "resolve_versions", "site_packages", "with_framework_ranges"]
