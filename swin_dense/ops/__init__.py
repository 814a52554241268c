"""Arithmetic as plain functions of tensors."""
