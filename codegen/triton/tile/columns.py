"""Takes a tile apart into its columns, and joins columns again. If one thread holds a whole row, both are free."""

from inductor_ext.codegen.triton.tile.kernel import TileKernel


def unpacked(k: TileKernel, tile: str, rows: int, width: int) -> list[str]:
    """Splits the variable ``tile`` into ``width`` columns, which must be a power of two."""
    if width == 1:
        return [tile]
    k.line(f"{tile}_0, {tile}_1 = tl.split(tl.reshape({tile}, [{rows}, {width // 2}, 2]))")
    halves = [unpacked(k, f"{tile}_{parity}", rows, width // 2) for parity in (0, 1)]
    return [column for pair in zip(*halves) for column in pair]


def packed(tiles: list[str], shape: list[int]) -> str:
    """Stacks ``tiles``, which all have ``shape``, along a new last axis."""
    if len(tiles) == 1:
        return tiles[0]
    joined = f"tl.join({packed(tiles[::2], shape)}, {packed(tiles[1::2], shape)})"
    return f"tl.reshape({joined}, {[*shape, len(tiles)]})"
