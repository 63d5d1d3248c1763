"""Adversarial walks over random sources, judged by independent validators."""
