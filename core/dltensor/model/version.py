"""The version, where both the build and the lowest layers can read it."""

VERSION = "0.2.0"
