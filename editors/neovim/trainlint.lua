-- For Neovim 0.11 or later. Copy this to ~/.config/nvim/lsp/trainlint.lua, and add to init.lua:
--   vim.lsp.enable("trainlint")
return {
  cmd = { "trainlint", "server" },
  filetypes = { "python", "yaml", "json", "sh", "bash", "make", "dockerfile", "markdown", "toml", "requirements" },
  -- The repository comes first, since a run's files are often spread over its packages.
  root_markers = { "trainlint.toml", ".git", "pyproject.toml", "requirements.txt" },
}
