"""Operations on models, the reconciler and rollouts."""
