"""The version, where both the build and the lowest layers can read it."""

VERSION = "0.1.0"
