"""Simulated GPUs, one for each library that talks to a card. They say nothing about speed."""
