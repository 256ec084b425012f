"""One weight format of each shape that the kernels tell apart."""

from app.quantization.formats import E2M1, WeightFormat
from app.quantization.quantizers import INT8, INT12, ROTATED_INT8

UNEVEN_LEVELS = tuple((step / 7.5) ** 3 / 2 + step / 15 for step in (code - 7.5 for code in range(16)))
FORMATS = {
    "Q4_K": WeightFormat(4, 32, shift="offsets", block_size=256),
    "Q6_K": WeightFormat(6, 16, zero=32, block_size=256),
    "Q8_0": WeightFormat(8, 32, zero=128),
    "Q2_K": WeightFormat(2, 16, shift="offsets", block_size=256),
    "Q3_K": WeightFormat(3, 16, zero=4, block_size=256),
    "Q5_0": WeightFormat(5, 32, zero=16),
    "Q5_1": WeightFormat(5, 32, shift="offsets"),
    "IQ1_S": WeightFormat.on_grid("IQ1_S", 32),
    "IQ2_XS": WeightFormat.on_grid("IQ2_XS", 16),
    "IQ3_XXS": WeightFormat.on_grid("IQ3_XXS", 32),
    "AWQ": WeightFormat(4, 128, scale_dtype="bfloat16", shift="zero_points"),
    "int8": INT8,
    "rotated int8": ROTATED_INT8,
    "NF4": WeightFormat(4, 64, scale_dtype="float32", codebook=UNEVEN_LEVELS),
    "MXFP4": WeightFormat(4, 32, scale_dtype="bfloat16", codebook=E2M1),
    "FP8": WeightFormat(8, 128, scale_dtype="float32", float_dtype="float8_e4m3fn"),
    "int12": INT12,
}
