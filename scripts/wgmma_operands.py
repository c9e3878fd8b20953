"""Prints src/neve/include/neve/ptx/wgmma_operands.cuh."""

WIDTHS = range(8, 257, 8)
INPUTS = 7


def header() -> str:
    lines = [
        "// Written by scripts/wgmma_operands.py. Inline PTX has no loops, so each width spells its operands out.",
        "#pragma once",
        "",
        "#define NEVE_BIND(AS, i) AS(d[i][0]), AS(d[i][1]), AS(d[i][2]), AS(d[i][3])",
    ]
    for width in WIDTHS:
        earlier = f"NEVE_BIND_{width - 8}(AS), " if width > 8 else ""
        lines.append(f"#define NEVE_BIND_{width}(AS) {earlier}NEVE_BIND(AS, {width // 8 - 1})")
    lines.append("")
    for width in WIDTHS:
        earlier = f'NEVE_SUMS_{width - 8} ", ' if width > 8 else '"'
        lines.append(f'#define NEVE_SUMS_{width} {earlier}{", ".join(f"%{width // 2 - 4 + i}" for i in range(4))}"')
    lines += [
        "",
        "// Each width, with the names of the operands that follow its sums.",
        "#define NEVE_WGMMA_WIDTHS(X) \\",
    ]
    for width in WIDTHS:
        names = ", ".join(f'"%{width // 2 + i}"' for i in range(INPUTS))
        lines.append(f"  X({width}, {names})" + " \\" * (width < WIDTHS[-1]))
    return "\n".join(lines)


if __name__ == "__main__":
    print(header())
