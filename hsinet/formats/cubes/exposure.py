"""How long and at what gain a camera exposed a cube, from the keys of each maker's header."""

import re

import numpy as np

from hsinet.errors import InputError
from hsinet.formats.cubes.cube import Header

# Specim (a time for each of two detectors), Resonon, PSI and HySpex, and others.
_SETTING = r"tint[12]?|shutter|integration[ _]?time|exposure(?:[ _]?time)?|gain"
_NUMBER = r"[+-]?[0-9]{1,12}(?:[.,][0-9]+)?(?:e[+-]?[0-9]{1,2})?"
_MILLISECONDS = {"s": 1e3, "sec": 1e3, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "usec": 1e-3, "ns": 1e-6}
_CALIBRATION_KEYS = ("description", "history", "label", "data units", "calibration type")


def exposure_settings(header: Header) -> dict[str, float]:
    """The times and the gain that a header states, as keys or inside its description. A time with a unit is in ms."""
    lines = [f"{key} = {value}" for key, value in header.fields.items() if key != "description"]
    text = "\n".join([str(header.fields.get("description", "")), *lines]).lower()
    found = re.findall(
        rf"(?m)(?:^|, )[ \t]*({_SETTING}) ?(?:[(\[](\w+)[)\]])? *[=:] *({_NUMBER}) ?(\w*)", text
    )
    settings = {
        re.sub("[ _]", "", key): float(value.replace(",", ".")) * _MILLISECONDS.get(before or after, 1)
        for key, before, value, after in found
    }
    return {key: value for key, value in settings.items() if value > 0 or key == "gain"}


def exposure_difference(first: Header, second: Header) -> str:
    """The settings that both state and that differ, as ``tint 20 against 10``; empty if there are none."""
    ours, theirs = exposure_settings(first), exposure_settings(second)
    return ", ".join(
        f"{key} {value:g} against {theirs[key]:g}"
        for key, value in ours.items()
        if key in theirs and not np.isclose(value, theirs[key], rtol=1e-3)
    )


def is_radiance(header: Header) -> bool:
    """Whether the maker's software has calibrated the cube, and so divided by its exposure already."""
    told = " ".join([header.file.stem, *(str(header.fields.get(key, "")) for key in _CALIBRATION_KEYS)])
    return re.search(r"(?i)radiance|radiometric|_(rad|rdn)[_ .]", told) is not None


def exposure_ratio(scene: Header, white: Header) -> np.ndarray:
    """(bands,) how many times more signal the same light gives in ``scene`` than in ``white``."""
    ours, theirs = exposure_settings(scene), exposure_settings(white)

    def refuse(cause: str) -> InputError:
        return InputError(
            f"{scene.file} and the white reference {white.file} were exposed differently "
            f"({exposure_difference(scene, white)}), and {cause}. Scan the white with the scan's settings."
        )

    if scene.gains is not None or white.gains is not None:
        raise refuse("their data gain values may or may not allow for that")
    ratio = np.ones(scene.shape[2])
    for key in (key for key in ours if key in theirs and ours[key] != theirs[key]):
        if key == "gain":
            if "shutter" not in ours and not re.search(r"(?i)resonon|pika", str(scene.fields)):
                raise refuse("the unit of this camera's gain is unknown")
            ratio *= 10 ** (np.clip(ours[key] - theirs[key], -200, 200) / 20)  # Resonon states decibels
        elif key in ("tint1", "tint2") and "tint2" in ours:
            span = re.findall(r"[0-9]{1,9}", str(scene.fields.get(f"vimg{key[-1]}", "")))
            if len(span) != 2 or not 1 <= int(span[0]) <= int(span[1]) <= len(ratio):
                raise refuse(f"the header does not say which bands {key} is for")
            ratio[int(span[0]) - 1 : int(span[1])] *= ours[key] / theirs[key]
        else:
            ratio *= ours[key] / theirs[key]
    return ratio
