import numpy as np
from numpy.typing import NDArray

def resize(
    pixels: NDArray[np.uint8],
    region: tuple[float, float, float, float],
    planes: NDArray[np.uint8],
    mirrors_x: bool,
    mirrors_y: bool,
    /,
) -> None: ...
