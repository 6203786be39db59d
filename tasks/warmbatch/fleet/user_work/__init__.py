"""The controllers' work on what users wrote: reading inputs, and recipes' steps. Any controller may do it."""
