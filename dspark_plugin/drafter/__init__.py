"""Drafters. Private."""
