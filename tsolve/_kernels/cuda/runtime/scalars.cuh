// Arithmetic that reads the same for real and complex numbers of either precision.
//
// Kernels include no CUDA header, since a user's machine may have none. The macros are the fields of a Program in
// compiler.py. Every argument is passed as eight bytes: a pointer, an int64 or a struct of those.
#pragma once

using int64 = long long;

template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;

  Complex() = default;
  Complex(R re, R im = 0) : re(re), im(im) {}
  template <class Other>
  explicit Complex(Complex<Other> z) : re(z.re), im(z.im) {}

  friend Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  friend Complex operator*(Complex a, Complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
  friend Complex operator*(R a, Complex b) { return {a * b.re, a * b.im}; }
  friend Complex operator/(Complex a, R b) { return {a.re / b, a.im / b}; }
  friend Complex operator/(Complex a, Complex b) {
    const R size = hypot(b.re, b.im);  // Dividing by it twice keeps |b|^2 from leaving the range.
    return a * Complex(b.re / size, -b.im / size) / size;
  }
  friend bool operator==(Complex a, Complex b) { return a.re == b.re && a.im == b.im; }
};

template <class R> R real_part(R x) { return x; }
template <class R> R real_part(Complex<R> z) { return z.re; }
template <class R> R imaginary_part(R) { return 0; }
template <class R> R imaginary_part(Complex<R> z) { return z.im; }
template <class R> R conjugate(R x) { return x; }
template <class R> Complex<R> conjugate(Complex<R> z) { return {z.re, -z.im}; }
template <class R> R modulus(R x) { return fabs(x); }
template <class R> R modulus(Complex<R> z) { return hypot(z.re, z.im); }
template <class R> bool is_finite(R x) { return isfinite(x); }
template <class R> bool is_finite(Complex<R> z) { return isfinite(z.re) && isfinite(z.im); }
template <class R> double widen(R x) { return x; }
template <class R> Complex<double> widen(Complex<R> z) { return Complex<double>(z); }

// a b + c, in as few fused operations as can be.
template <class R> R multiply_add(R a, R b, R c) { return fma(a, b, c); }
template <class R> Complex<R> multiply_add(Complex<R> a, Complex<R> b, Complex<R> c) {
  return {fma(a.re, b.re, fma(-a.im, b.im, c.re)), fma(a.re, b.im, fma(a.im, b.re, c.im))};
}

// Formats for memory only. Their arithmetic is float's.
struct Float16 {
  unsigned short bits;

  Float16() = default;
  explicit Float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct BFloat16 {
  unsigned short bits;

  BFloat16() = default;
  explicit BFloat16(float x) {
    const unsigned word = __float_as_uint(x), to_nearest_even = 0x7fff + (word >> 16 & 1);
    bits = isnan(x) ? 0x7fc0 : (word + to_nearest_even) >> 16;
  }
  operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

using Stored = STORED;
using Value = decltype(Stored() + Stored());
using Real = decltype(real_part(Value()));
using Wide = decltype(widen(Value()));
using Index = INDEX_TYPE;
using Offset = OFFSET;

constexpr double EPSILON = sizeof(Real) == 4 ? 0x1p-23 : 0x1p-52;

inline int exponent_of(double x) {
  int exponent;
  frexp(x, &exponent);
  return exponent;
}

// The power of two that brings a magnitude to between 1/2 and 1.
inline double unit_of(double magnitude) {
  return ldexp(1.0, -max(-MAX_EXPONENT, min(isfinite(magnitude) ? exponent_of(magnitude) : 0, MAX_EXPONENT)));
}

// conj(a) b, and its real part, in double precision.
template <class T> auto dot(T a, T b) { return conjugate(widen(a)) * widen(b); }
template <class T> double real_dot(T a, T b) { return real_part(dot(a, b)); }

// Several numbers that are summed together.
template <class A, class B>
struct Pair {
  A first;
  B second;
  friend Pair operator+(Pair a, Pair b) { return {a.first + b.first, a.second + b.second}; }
};

template <int N>
struct Doubles {
  double at[N];
  friend Doubles operator+(Doubles a, Doubles b) {
    for (int k = 0; k < N; ++k) a.at[k] += b.at[k];
    return a;
  }
};

// A maximum of numbers that are not negative, for wherever a sum is taken.
struct Largest {
  double value;
  friend Largest operator+(Largest a, Largest b) { return {fmax(a.value, b.value)}; }
};

struct Nothing {};

// Keep a value in registers. Otherwise the compiler recomputes a number or an address at each use.
template <class T>
T kept(T value) {
  if constexpr (sizeof(T) == 4) asm("" : "+r"(value));
  else asm("" : "+l"(value));
  return value;
}

template <class T>
T* kept(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Loads and stores of what an iteration touches only once. When STREAMING, it is the first to leave the caches.
template <class T> T load_evicting(const T* at) { return __ldcs(at); }
template <class R> Complex<R> load_evicting(const Complex<R>* at) { return {__ldcs(&at->re), __ldcs(&at->im)}; }
template <class T> T load_once(const T* at) { return STREAMING ? load_evicting(at) : *at; }

template <class T> void store_once(T* at, T value) { STREAMING ? __stcs(at, value) : void(*at = value); }
template <class R> void store_once(Complex<R>* at, Complex<R> value) { *at = value; }
