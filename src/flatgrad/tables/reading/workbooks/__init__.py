"""Workbooks. fastexcel reads the values, once the places of the cells have shown that it can afford to."""
