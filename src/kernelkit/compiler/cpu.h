// Stands in for TileLang's CPU header. It adds bfloat16, FP8 and T.print, and compiles in a fraction of the time.
// The macro gives C's own headers. libstdc++'s would bring in <cmath>, which takes half of a small program's time.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS

template <class To, class From> static inline To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Both 16-bit floats compute in float32, and round to nearest even after every operation, as a GPU does.
struct half {
  uint16_t bits;
  half() = default;
  half &operator=(float value) { return *this = half(value); }
  explicit half(float value) {
    uint32_t word = bits_as<uint32_t>(value), size = word & 0x7fffffff;
    if (size > 0x7f800000) bits = 0x7e00;
    else if (size >= 0x47800000) bits = 0x7c00;
    // Adding 0.5 leaves a subnormal's mantissa, already rounded, in the low bits.
    else if (size < 0x38800000) bits = bits_as<uint32_t>(fabsf(value) + 0.5f) - 0x3f000000;
    else bits = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    bits |= word >> 16 & 0x8000;
  }
  operator float() const {
    uint32_t size = bits & 0x7fff;
    float value = size < 0x400 ? size * 0x1p-24f : bits_as<float>((size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000));
    return bits >> 15 ? -value : value;
  }
};

struct bfloat16 {
  uint16_t bits;
  bfloat16() = default;
  bfloat16 &operator=(float value) { return *this = bfloat16(value); }
  explicit bfloat16(float value) {
    uint32_t word = bits_as<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const { return bits_as<float>(uint32_t(bits) << 16); }
};

#define ROUNDED(T, OP) static inline T operator OP(T a, T b) { return T(float(a) OP float(b)); }
ROUNDED(half, +) ROUNDED(half, -) ROUNDED(half, *) ROUNDED(half, /)
ROUNDED(bfloat16, +) ROUNDED(bfloat16, -) ROUNDED(bfloat16, *) ROUNDED(bfloat16, /)

// FP8 rounds to nearest even and saturates, as a GPU's cvt.rn.satfinite does: even infinity becomes the largest number.
template <int MANTISSA, int BIAS, int LARGEST> static inline uint8_t to_fp8(float value) {
  if (value != value) return 0x7f;
  float size = fminf(fabsf(value), LARGEST);
  int exponent = size < ldexpf(1, 1 - BIAS) ? 1 - BIAS : ilogbf(size);
  int steps = rintf(ldexpf(size, MANTISSA - exponent));  // With the leading 1, which carries into the exponent.
  return (((exponent + BIAS - 1) << MANTISSA) + steps) | (signbit(value) ? 0x80 : 0);
}

extern "C" inline uint8_t to_e4m3(float value) { return to_fp8<3, 7, 448>(value); }
extern "C" inline uint8_t to_e5m2(float value) { return to_fp8<2, 15, 57344>(value); }
// An e5m2 is the upper byte of a half. An e4m3 has one bit less of exponent, and no infinity.
extern "C" inline float from_e5m2(uint8_t code) { return bits_as<half>(uint16_t(code << 8)); }
extern "C" inline float from_e4m3(uint8_t code) {
  return (code & 0x7f) == 0x7f ? NAN : 256 * float(bits_as<half>(uint16_t((code & 0x80) << 8 | (code & 0x7f) << 7)));
}

template <class... Values> static int print_line(const char *format, Values... values) {
  printf(format, values...);
  putchar('\n');
  return fflush(stdout);
}

static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }

extern "C" inline double scaled_whole(int64_t whole, int32_t exponent) { return ldexp(double(whole), exponent); }
