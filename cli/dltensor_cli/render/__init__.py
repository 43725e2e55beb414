"""Turns the library's records into lines: tables, trees and pictures."""
