"""The version of this release. A study records the one that created it."""

VERSION = "0.4.0"
