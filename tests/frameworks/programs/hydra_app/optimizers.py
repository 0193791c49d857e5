"""What conf/optimizer names. No module imports this one: Hydra does."""


class Momentum:
    def __init__(self, lr, decay):
        self.lr, self.decay, self.velocity = lr, decay, 0.0

    def step(self, weights, gradient):
        self.velocity = self.decay * self.velocity + gradient
        return weights - self.lr * self.velocity
