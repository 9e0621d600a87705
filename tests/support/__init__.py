"""What several test files share: helpers, makers of fixtures, and the test clusters."""
