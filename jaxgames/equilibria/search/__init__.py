"""Methods that propose a solution. None of them judges its own result."""
