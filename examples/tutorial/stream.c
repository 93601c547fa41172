/* The tutorial's model as firmware runs it: one step per call, no files, results on the console.
 *
 *   nntr inspect sine.info --export sine.h
 *   cc stream.c -lm -o stream        (add -DBUG to sum the GRU's two biases in advance)
 */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "sine.h"

#define COUNT(array) (int)(sizeof(array) / sizeof((array)[0]))
enum {
  ROWS = COUNT(sine_signal_input),
  STEPS = COUNT(sine_signal_input[0]),
  FEATURES = COUNT(sine_gru_weight_ih),
  UNITS = COUNT(sine_gru_weight_hh),
  Z = 0, R = UNITS, G = 2 * UNITS /* where the update, reset and candidate columns start */
};

static float h[UNITS];

static float sigmoid(float a) { return 1 / (1 + expf(-a)); }

static void reset(void) { memset(h, 0, sizeof h); }

/* Takes one sample, and returns the prediction of the next. */
static float step(const float *x) {
  float from_x[3 * UNITS], from_h[3 * UNITS];
  for (int j = 0; j < 3 * UNITS; j++) {
#ifdef BUG
    from_x[j] = sine_gru_bias_ih[j] + sine_gru_bias_hh[j], from_h[j] = 0;
#else
    from_x[j] = sine_gru_bias_ih[j], from_h[j] = sine_gru_bias_hh[j];
#endif
    for (int i = 0; i < FEATURES; i++) from_x[j] += x[i] * sine_gru_weight_ih[i][j];
    for (int i = 0; i < UNITS; i++) from_h[j] += h[i] * sine_gru_weight_hh[i][j];
  }
  float y = sine_head_bias[0];
  for (int i = 0; i < UNITS; i++) {
    float z = sigmoid(from_x[Z + i] + from_h[Z + i]), r = sigmoid(from_x[R + i] + from_h[R + i]);
    h[i] = z * h[i] + (1 - z) * tanhf(from_x[G + i] + r * from_h[G + i]);
    y += h[i] * sine_head_weight[i][0];
  }
  return y;
}

int main(void) {
  for (int row = 0; row < ROWS; row++) {
    float y = 0;
    reset();
    for (int t = 0; t < STEPS; t++) y = step(sine_signal_input[row][t]);
    printf("%.7f\n", y);
  }
  return 0;
}
