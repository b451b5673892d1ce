"""What the op families share: how a family is declared and routed, and helpers for FX graphs and Inductor IR."""
