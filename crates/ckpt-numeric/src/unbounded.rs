//! Arithmetic on exponents, for sums of squares that F64 cannot hold.

/// Two to an `exponent` of -1022 to 1023.
pub const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
