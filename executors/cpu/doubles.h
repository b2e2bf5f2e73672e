// More functions of f64 in straight-line code. Follows functions.h.
//
// The polynomials are Chebyshev fits, and the comment on each function gives its largest measured error with FMA.

namespace tf {

TF_FN f64 exp2(f64 x) {  // 1.5 ulp
  f64 clamped = within(x, -2000, 1025), n = round(clamped), half = floor(n * 0.5);
  return (1 + expm1_near_0((clamped - n) * 0x1.62e42fefa39efp-1)) * whole_power(half) * whole_power(n - half);
}

// The logarithm whose value is `of_2` at 2 and `of_e` at e. Both come in two words, so that whole results are exact.
TF_FN f64 scaled_log(f64 x, f64 of_2, f64 of_2_low, f64 of_e, f64 of_e_low) {
  WideLogParts p = log_parts(x);
  f64 whole = p.exponent * of_2, part = p.f * of_e, sum = whole + part;
  f64 low = mul_add(p.f, of_e_low, mul_add(p.exponent, of_2_low, mul_add(p.f, of_e, -part)));
  return log_or_edge(x, sum + mul_add(p.tail - p.square, of_e, low + ((whole - sum) + part)));
}

TF_FN f64 log2(f64 x) { return scaled_log(x, 1, 0, LOG2_E_64, 0x1.777d0ffda0d24p-56); }  // 1 ulp

TF_FN f64 log10(f64 x) {  // 1 ulp
  return scaled_log(x, 0x1.34413509f4p-2, 0x1.cff7988f8959bp-41, 0x1.bcb7b1526e50ep-2, 0x1.95355baaafad3p-57);
}

TF_FN f64 atanh(f64 x) {  // 2 ulp
  f64 a = abs(x);
  return copysign(0.5 * log1p(2 * a / (1 - a)), x);
}

TF_FN f64 erf(f64 x) {  // 2 ulp
  f64 a = within(abs(x), 0, 6), square = a * a;
  f64 ratio = polynomial(square, 0.12837916709551256, -0.37612638903183543, 0.11283791670945006,
                         -0.02686617064323777, 0.0052239776071164225, -0.0008548325975389692,
                         0.00012055294904839707, -1.492473690741966e-05, 1.6447424703317362e-06,
                         -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10);
  f64 scaled = polynomial(0.75 * (1 - a) / (3 + a), 0.427583576155807, 1.4571307455141316, 2.4481723072277526,
                          2.900110477083981, 2.2879342060102577, 0.9437101962372705, -0.12569625661254819,
                          -0.3194255703424392, -0.021544249029564026, 0.11314201389505385, 0.010297801566617677,
                          -0.03425457873923524, 0.03166031941806118, 0.05592515829443597, 0.020483632847210515,
                          -0.00011080024529446188);
  ExpParts p = exp_parts(-square);
  f64 far = mul_add(mul_add(scaled, p.rest, scaled), -whole_power(p.n), 1.);
  return copysign(select(a < 1, mul_add(a, ratio, a), far), x);
}

// Inverses of the sine, cosine and tangent

// The angle whose tangent is rise / run, for two numbers that are not negative and have a finite sum.
TF_FN f64 acute_angle(f64 rise, f64 run) {
  bool steep = rise > run;
  f64 less = select(steep, run, rise), more = select(steep, rise, run);
  bool turned = less > 0.41421356237309503 * more;  // then it is measured from the diagonal
  f64 t = select(turned, less - more, less) / select(turned, less + more, more);
  f64 series = polynomial(t * t, -0.3333333333333333, 0.19999999999995513, -0.1428571428466518,
                          0.11111111015146714, -0.0909090457366906, 0.07692183087342026, -0.06664509989818045,
                          0.058581362519061465, -0.05085383488842831, 0.03922974453661223, -0.019174543572021332);
  f64 angle = mul_add(t * t * t, series, t), quarters = select(turned, 0.5, select(steep, 1., 0.));
  return mul_add(quarters, HALF_PI<f64>, mul_add(quarters, HALF_PI_LOW<f64>, select(steep, -angle, angle)));
}

TF_FN f64 atan(f64 x) { return copysign(acute_angle(abs(x), 1.), x); }  // 2.5 ulp

TF_FN f64 arc_series(f64 square) {
  return polynomial(square, 0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531247,
                    0.02237217294214989, 0.017352392720869973, 0.013971212973552933, 0.011479177415184906,
                    0.01032281435018578, 0.005457506718640358, 0.01740087944269402, -0.014851887071247204,
                    0.028757851367421566);
}

}  // namespace tf
