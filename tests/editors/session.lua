-- Opens the JSON and the script, applies the quick fix, and prints what Neovim showed as JSON.
vim.opt.runtimepath:append(arg[1])
vim.cmd("filetype on")
vim.lsp.enable("trainlint")

local function wait_for(condition)
  assert(vim.wait(120000, condition, 50), "timed out")
end

local function underlined(name)
  vim.cmd.edit(name)
  wait_for(function()
    return #vim.diagnostic.get(0) > 0 and #vim.lsp.get_clients({ bufnr = 0 }) == 1
  end)
  local found = vim.diagnostic.get(0)[1]
  vim.api.nvim_win_set_cursor(0, { found.lnum + 1, found.col })
  return { found.code, vim.api.nvim_buf_get_text(0, found.lnum, found.col, found.end_lnum, found.end_col, {})[1] }
end

local seen = { json = underlined("ds_config.json"), shell = underlined("train.sh"), python = underlined("train.py") }
vim.lsp.buf.code_action({
  apply = true,
  filter = function(action)
    return action.title:find("use_reentrant") ~= nil
  end,
})
wait_for(function()
  return #vim.diagnostic.get() == 0
end)
vim.cmd("silent write")
io.stdout:write(vim.json.encode(seen))
