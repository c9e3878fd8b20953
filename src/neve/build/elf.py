"""What a shared library asks of the dynamic loader. Machines that run bundles often have no binutils."""

import struct
from typing import NamedTuple

_DYNAMIC_SECTION, _NEEDED, _RUN_PATHS = 6, 1, (15, 29)


class Dependencies(NamedTuple):
    libraries: tuple[str, ...]
    run_paths: tuple[str, ...]


def dependencies(image: bytes) -> Dependencies:
    try:
        magic, table, entry_size, count = struct.unpack_from("<6s34xQ10xHH", image)
        if magic != b"\x7fELF\x02\x01":
            raise ValueError("wrong signature")
        sections = [struct.unpack_from("<4xI16xQQI", image, table + i * entry_size) for i in range(count)]
        ((_, start, size, names),) = (section for section in sections if section[0] == _DYNAMIC_SECTION)
        entries = list(struct.iter_unpack("<qQ", image[start : start + size]))

        def strings(*tags: int) -> tuple[str, ...]:
            starts = (sections[names][1] + offset for tag, offset in entries if tag in tags)
            return tuple(image[first : image.index(0, first)].decode() for first in starts)

        return Dependencies(strings(_NEEDED), strings(*_RUN_PATHS))
    except (struct.error, ValueError, IndexError) as error:
        raise ValueError(f"it is not a 64-bit shared library ({error})") from None
