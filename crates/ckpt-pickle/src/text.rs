//! Numbers and strings as protocol 0 spells them, and integers beyond 64 bits.

use num_bigint::BigInt;

use crate::Node;

/// Decimal conversion is quadratic. Python's own limit is 4,300 digits.
const MAX_DIGITS: usize = 20_000;

/// The decimal digits of a [`Node::BigInt`], or `None` if there are absurdly many.
pub fn big_int_to_decimal(bytes: &[u8]) -> Option<String> {
    (bytes.len() <= MAX_DIGITS / 2).then(|| BigInt::from_signed_bytes_le(bytes).to_string())
}

/// The node for an integer in decimal digits, or `None` if they are not that or are absurdly many.
pub fn int_from_decimal(digits: &str) -> Option<Node> {
    int_from_text(digits.as_bytes())
}

pub fn int_from_bytes(bytes: &[u8]) -> Node {
    int_node(&BigInt::from_signed_bytes_le(bytes))
}

pub fn int_from_text(text: &[u8]) -> Option<Node> {
    let digits = text.trim_ascii();
    let digits = digits.strip_suffix(b"L").unwrap_or(digits);
    if digits.len() > MAX_DIGITS {
        return None;
    }
    BigInt::parse_bytes(digits, 10).as_ref().map(int_node)
}

fn int_node(value: &BigInt) -> Node {
    i64::try_from(value).map_or_else(|_| Node::BigInt(value.to_signed_bytes_le().into()), Node::Int)
}

pub fn number<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.trim().parse().ok()
}

fn hex(rest: &mut &[u8], count: usize) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(rest.split_off(..count)?).ok()?, 16).ok()
}

/// The argument of `STRING`: a quoted Python 2 literal.
pub fn unquote(literal: &[u8]) -> Option<Box<[u8]>> {
    let ([b'\'', inner @ .., b'\''] | [b'"', inner @ .., b'"']) = literal else { return None };
    let mut rest = inner;
    let mut bytes = Vec::new();
    while let Some(&byte) = rest.split_off_first() {
        if byte != b'\\' {
            bytes.push(byte);
            continue;
        }
        match *rest.split_off_first()? {
            b'n' => bytes.push(b'\n'),
            b'r' => bytes.push(b'\r'),
            b't' => bytes.push(b'\t'),
            b'a' => bytes.push(0x07),
            b'b' => bytes.push(0x08),
            b'v' => bytes.push(0x0b),
            b'f' => bytes.push(0x0c),
            b'x' => bytes.push(hex(&mut rest, 2)? as u8),
            first @ b'0'..=b'7' => {
                let more = rest.iter().take(2).take_while(|d| matches!(d, b'0'..=b'7')).count();
                let digits = rest.split_off(..more)?.iter();
                bytes.push(digits.fold(first - b'0', |sum, d| sum.wrapping_mul(8) + (d - b'0')));
            }
            quoted @ (b'\\' | b'\'' | b'"') => bytes.push(quoted),
            other => bytes.extend([b'\\', other]),
        }
    }
    Some(bytes.into())
}

/// The argument of `UNICODE`: Latin-1 with `\u` and `\U` escapes.
pub fn unescape_unicode(mut rest: &[u8]) -> Option<Box<[u8]>> {
    let mut utf8 = Vec::new();
    while let Some(&byte) = rest.split_off_first() {
        if byte != b'\\' {
            push_code_point(&mut utf8, byte.into())?;
            continue;
        }
        match rest.split_off_first() {
            Some(b'u') => push_code_point(&mut utf8, hex(&mut rest, 4)?)?,
            Some(b'U') => push_code_point(&mut utf8, hex(&mut rest, 8)?)?,
            Some(&other) => {
                utf8.push(b'\\');
                push_code_point(&mut utf8, other.into())?;
            }
            None => utf8.push(b'\\'),
        }
    }
    Some(utf8.into())
}

fn push_code_point(utf8: &mut Vec<u8>, code: u32) -> Option<()> {
    if (0xD800..0xE000).contains(&code) {
        // A lone surrogate, encoded as the binary protocols do ("surrogatepass").
        utf8.extend([0xED, 0x80 | (code >> 6 & 0x3F) as u8, 0x80 | (code & 0x3F) as u8]);
    } else {
        utf8.extend(char::from_u32(code)?.encode_utf8(&mut [0; 4]).as_bytes());
    }
    Some(())
}
